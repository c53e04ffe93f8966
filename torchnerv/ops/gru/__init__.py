"""The GRU. `reference` defines it, and `dispatch` picks the backend for a `call.Call`."""
