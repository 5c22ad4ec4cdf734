"""What an operator is, and how calls are dispatched, traced, differentiated and fused."""
