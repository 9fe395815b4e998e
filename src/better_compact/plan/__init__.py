"""A plan is plain data. Replaying one applies what it recorded and runs no stage."""
