"""The two carriers, REST and the stream. They translate, and leave the work to `runtime`."""
