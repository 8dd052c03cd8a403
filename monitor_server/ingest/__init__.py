"""Takes in the frames that writers send, and answers them with receipts."""
