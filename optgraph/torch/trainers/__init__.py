"""What the callbacks for Trainer and Lightning share."""
