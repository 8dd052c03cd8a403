"""Taking in the frames that writers send, and answering them with receipts."""
