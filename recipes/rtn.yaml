# Round to nearest: each block's scale maps its largest weight to 6. Needs no data.
method: rtn
