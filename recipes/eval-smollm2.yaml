# Every recipe on SmolLM2-135M. It is the accuracy table in docs/benchmarks.md.
#   nvfp4kit compare eval-smollm2 -o comparison
model: HuggingFaceTB/SmolLM2-135M
data: wikitext2
window: 1024
windows: 16
recipes:
  - rtn
  - fast
  # These two write their own calibration text.
  - calibrated
  - best
  - {name: "calibrated, WikiText", recipe: calibrated, calibration: wikitext2-valid, calibration_rows: 64}
  - {name: "5.5 bits, WikiText", recipe: calibrated, calibration: wikitext2-valid, calibration_rows: 64, bits: 5.5}
  - {name: "w4a4, WikiText", recipe: w4a4, calibration: wikitext2-valid, calibration_rows: 64}
  - {name: "best, WikiText", recipe: best, calibration: wikitext2-valid}
# tasks: [arc_easy, hellaswag]
