"""Groups a graph's ops into sites, one for each kernel, and decides which values get memory."""
