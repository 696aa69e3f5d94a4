# GPTQ, aimed at the source's outputs, with tokens weighted by how much they matter. It holds one
# block at a time, and resumes if it is stopped.
method: gptq
# With no text given, the model writes its own.
# calibration: my-text.jsonl
calibration_rows: 256

# These work in any recipe:
# bits: 5.5                      # keep the most sensitive layers wider, within this mean
# skip: [model.layers.0]         # leave as they are
# pin: {"*.down_proj": fp8}      # nvfp4, fp8 or dense
# pack_head: true
# kv_cache_scales: true
