"""Where arrays live, and how a per-device function is launched."""
