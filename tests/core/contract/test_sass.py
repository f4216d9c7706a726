import pytest

from lanewise.core.contract.sass import misassembled_copies, overwritten_in_flight

DOT = "HGMMA.64x16x16.F32 R24, R40, gdesc[UR4], R24, gsb0"


def loop(*instructions):
    lines = [f"        /*{16 * index:04x}*/   {text} ;" for index, text in enumerate(instructions)]
    return "\n".join([".L_x_1:", *lines, "        /*0ff0*/   @P0 BRA `(.L_x_1) ;"])


@pytest.mark.parametrize(
    ("write", "registers"),
    [("HFMA2 R41, R2, R3, R4", {41}), ("@!P1 LDS.128 R40, [R2]", {40, 41, 42, 43}), ("HFMA2 R44, R40, R3, R4", set())],
)
def test_the_next_turn_may_not_write_what_a_running_dot_reads(write, registers):
    assert overwritten_in_flight(loop(write, DOT, "WARPGROUP.DEPBAR.LE gsb0, 0x1")) == registers


def test_a_wait_for_every_dot_frees_its_registers():
    assert not overwritten_in_flight(loop("HFMA2 R41, R2, R3, R4", DOT, "WARPGROUP.DEPBAR.LE gsb0, 0x0"))


@pytest.mark.parametrize(("register", "count"), [("UR8", 0), ("UR10", 0), ("UR1", 1), ("UR13", 1)])
def test_a_copys_descriptor_starts_at_an_even_register(register, count):
    assert misassembled_copies(loop(f"LDGSTS.E.BYPASS.128 [R5], desc[{register}][R54.64]")) == count
