"""Operations that several families use: a float64 reference, a CPU back end and a GPU back end."""
