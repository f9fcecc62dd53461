"""The handles that users hold on sources, weight maps, and trees."""
