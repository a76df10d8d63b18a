//! Exit codes, which are the same for every command.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Exit {
    Passed = 0,
    /// The gate failed.
    Failed = 1,
    /// The input or the set-up was wrong, so nothing was judged.
    Refused = 2,
}

impl Exit {
    pub fn of(passed: bool) -> Self {
        if passed { Self::Passed } else { Self::Failed }
    }

    /// Prints `error` to stderr and returns `Refused`.
    pub fn refuse(error: &anyhow::Error) -> Self {
        let message = crate::text::printable(&format!("{error:#}"));
        crate::text::print_error(&format!("error: {message}"));
        Self::Refused
    }
}

impl From<Exit> for std::process::ExitCode {
    fn from(exit: Exit) -> Self {
        (exit as u8).into()
    }
}
