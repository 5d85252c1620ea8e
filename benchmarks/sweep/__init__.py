"""Cases drawn at random, one module for each kind of job, and the code that times and ranks them."""
