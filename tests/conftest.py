import os

# One thread, since tests run side by side and OpenMP's threads wait for each other by spinning.
# It is read when torch is imported, here and in every process that a test starts.
os.environ["OMP_NUM_THREADS"] = "1"
