"""What each rank of a layout would hold, and which layouts fit in a given memory."""
