"""Copies pages and recurrent snapshots between the devices and host memory."""
