"""`mpjax check`: are the numbers right on this device, and how fast is a step?"""
