# A comparison that takes minutes on a laptop and needs no data set. Copy it for your own model.
#   nvfp4kit compare eval-quick -o comparison
model: HuggingFaceTB/SmolLM2-135M
# data: my-text.txt              # The default is a short built-in sample.
recipes:
  - rtn
  - fast
  - {name: calibrated, recipe: calibrated, calibration_rows: 16}
# checkpoints: [made-by-another-tool]
