"""What the feedback loop stores: logged requests, joined rows and live accuracy."""
