"""What a trainer does with whole rollouts: comparing their disks, grading and checkpointing."""
