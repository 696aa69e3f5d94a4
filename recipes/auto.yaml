# The default: brief GPTQ on a small, varied text that ships with nvfp4kit.
# A model that cannot be calibrated is rounded as by `fast`.
method: gptq
calibration: bundled
