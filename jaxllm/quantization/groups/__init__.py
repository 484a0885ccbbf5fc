"""What the integer and FP4 formats share: their decoded form, and its way to the devices."""
