"""What is the same for every contender."""

GAME = "CartPole-v1"
FPS = 60
DOWN_BPS = 256_000
THREADS = 1
SEED = 1

HIDDEN = [256, 256]
BATCH = 1536
MINIBATCH = 256
EPOCHS = 8
LR = 3e-4
GAMMA = 0.995
GAE_LAMBDA = 0.97
CLIP = 0.2
ENTROPY = 0.01
GRAD_CLIP = 0.5
FRAGMENT = 256

REFRESH_STEPS = BATCH + 4 * FPS
"""A batch, and four seconds to train on it: each refresh of the classic client then finds new weights."""
