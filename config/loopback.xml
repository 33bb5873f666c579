<?xml version="1.0"?>
<!-- Fast DDS on shared memory and 127.0.0.1 alone. The demo and the tests run under this. -->
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>memory</transport_id>
      <type>SHM</type>
      <!-- Four processes fit into the 64 MB of /dev/shm that Docker gives. -->
      <segment_size>10485760</segment_size>
      <!-- A restarted process takes over its old port, where nothing arrives until the others
           have noticed the death. By default that takes up to two seconds. -->
      <healthy_check_timeout_ms>300</healthy_check_timeout_ms>
    </transport_descriptor>
    <transport_descriptor>
      <transport_id>loopback</transport_id>
      <type>UDPv4</type>
      <!-- All others describe themselves to a new process at once. What overflows its socket is
           sent again only a second later. -->
      <receiveBufferSize>524288</receiveBufferSize>
      <interfaceWhiteList>
        <address>127.0.0.1</address>
      </interfaceWhiteList>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="loopback" is_default_profile="true">
    <rtps>
      <userTransports>
        <transport_id>memory</transport_id>
        <transport_id>loopback</transport_id>
      </userTransports>
      <useBuiltinTransports>false</useBuiltinTransports>
      <!-- A process that missed the first announcement finds this one in 0.5 s, not 3 s. -->
      <builtin>
        <discovery_config>
          <leaseAnnouncement>
            <sec>0</sec>
            <nanosec>500000000</nanosec>
          </leaseAnnouncement>
        </discovery_config>
      </builtin>
    </rtps>
  </participant>
</profiles>
