"""Messages to text through a chat template, and the turns to train on."""
