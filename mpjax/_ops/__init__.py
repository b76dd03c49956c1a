"""mpjax's own operations, with their derivatives and their lowerings."""
