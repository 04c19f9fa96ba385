"""What the callbacks for Trainer and Lightning share, and what they need of those libraries."""
