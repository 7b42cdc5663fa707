"""The floor: imports torch once, then forks 8 ranks for each port that it reads. Nothing is supervised."""

import os
import sys

import ddp
import torch._dynamo
import torch.distributed

for port in sys.stdin:
    for rank in range(8):
        if os.fork() == 0:
            os.environ.update(
                RANK=str(rank), WORLD_SIZE="8", MASTER_ADDR="127.0.0.1", MASTER_PORT=port.strip()
            )
            ddp.main()
            os._exit(0)
    assert not any(os.wait()[1] for _ in range(8))
    print(torch.__version__, flush=True)
os._exit(0)
