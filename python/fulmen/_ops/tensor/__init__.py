"""Operations on plain tensors."""
