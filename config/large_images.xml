<?xml version="1.0"?>
<!-- Fast DDS for a camera driver: 64 MB of shared memory in place of 0.5 MB holds two 4K images.
     The built-in transports stay, UDPv4 among them, so discovery reaches as far as it did. -->
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>memory</transport_id>
      <type>SHM</type>
      <segment_size>67108864</segment_size>
      <!-- A restarted process takes over its old port, where nothing arrives until the others
           have noticed the death. By default that takes up to two seconds. -->
      <healthy_check_timeout_ms>300</healthy_check_timeout_ms>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="large_images" is_default_profile="true">
    <rtps>
      <userTransports>
        <transport_id>memory</transport_id>
      </userTransports>
      <!-- All others describe themselves to a new process at once. What overflows its socket is
           sent again only a second later. -->
      <listenSocketBufferSize>524288</listenSocketBufferSize>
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
