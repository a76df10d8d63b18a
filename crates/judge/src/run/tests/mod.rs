//! The judge against made-up evidence. `tests/` has the same claims on real ranks.

mod checks;
mod completeness;
mod made_up;
