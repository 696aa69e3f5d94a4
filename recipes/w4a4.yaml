# `calibrated` for Blackwell's FP4 tensor cores. It adds a scale for each layer's input, and fits
# the weights to inputs that are rounded to NVFP4.
method: gptq
activations: true
# With no text given, the model writes its own.
# calibration: my-text.jsonl
calibration_rows: 256
