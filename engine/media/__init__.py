"""Images, video and audio."""
