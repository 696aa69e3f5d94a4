# The default. Tries twelve scales for each block of 16 weights and keeps the one with the least
# squared error. Needs no data.
method: search
