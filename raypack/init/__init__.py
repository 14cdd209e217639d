"""`raypack init`: looks at a sample of a file, and writes a job for it. No other command guesses like this."""
