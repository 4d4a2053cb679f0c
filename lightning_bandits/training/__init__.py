"""What `BanditModule` needs beside the algorithm: checks of a Trainer, totals, and checkpoints."""
