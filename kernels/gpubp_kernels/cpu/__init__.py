"""The fused CPU engine, in Numba. From the top down:

engine, ranks, jobs                        the contract, as jobs for compiled code
threads, pool, staffing                    the threads that run a job
plan                                       which threads take what
table, workspace, memory, records          the table of stages, and where each array lies
step, stages, matmuls, blocks, lists       Numba: a step as phases and stages, and a matmul as cache blocks
tiles, sparse_tiles, epilogues             the vector kernels of matmuls
gather, head, rowwise                      the other vector kernels
vector, functions, row_views, compiler     how those are written and compiled
"""
