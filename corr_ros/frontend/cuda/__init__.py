"""ORB, Hamming matching, GMS and sub-pixel refinement with all data resident on the GPU."""
