"""The Dask backend: the client connection, cluster monitoring, and the transport of rounds."""
