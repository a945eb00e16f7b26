"""The operations, KV storage and sampling for each kind of device, behind one protocol."""
