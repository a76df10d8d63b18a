//! Refusals: the errors that stop a command with exit code 2 before it has judged anything.

use std::{fmt, io};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RefusalKind {
    /// A flag or a file is wrong, and the user can correct it.
    BadInput,
    /// The model or the manifest is sound, but asks for something that tpgate does not implement.
    Unsupported,
    /// The model is not in a folder, in the cache or on the hub.
    ModelUnavailable,
    /// A file could not be read or written.
    Io,
    /// MPI, a GPU, the network or a launcher is missing or does not work.
    Environment,
}

/// An error together with its kind. Unlike other errors, it can be sent to another process.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Refusal {
    pub kind: RefusalKind,
    pub message: String,
}

impl RefusalKind {
    pub fn because(self, message: impl fmt::Display) -> Refusal {
        Refusal { kind: self, message: format!("{message:#}") }
    }
}

impl Refusal {
    /// Converts any error. The kind comes from the first cause that is a `Refusal` or an I/O error,
    /// and is `BadInput` if there is no such cause.
    pub fn of(error: &anyhow::Error) -> Self {
        let kind = error.chain().find_map(|cause| match cause.downcast_ref::<Refusal>() {
            Some(refusal) => Some(refusal.kind),
            None => cause.is::<io::Error>().then_some(RefusalKind::Io),
        });
        kind.unwrap_or(RefusalKind::BadInput).because(error)
    }

    /// Puts `prefix` in front of the message.
    pub fn prefixed(&self, prefix: &str) -> Self {
        self.kind.because(format!("{prefix}{self}"))
    }

    /// Names the ranks that gave a refusal which the others did not give. What only some ranks find
    /// unsupported is a fault of their hosts, since all ranks should have the same files.
    pub fn on_some_ranks(&self, ranks: &str) -> Self {
        let kind = match self.kind {
            RefusalKind::Unsupported => RefusalKind::Environment,
            kind => kind,
        };
        kind.because(format!("{ranks}: {self}"))
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Refusal {}

pub trait RefuseAs<T> {
    /// Gives any error this kind, and keeps its message.
    fn refuse_as(self, kind: RefusalKind) -> anyhow::Result<T>;
}

impl<T> RefuseAs<T> for anyhow::Result<T> {
    fn refuse_as(self, kind: RefusalKind) -> anyhow::Result<T> {
        self.map_err(|error| kind.because(error).into())
    }
}

#[cfg(test)]
mod tests {
    use anyhow::{Context, anyhow};

    use super::{RefusalKind::*, *};

    #[test]
    fn the_kind_survives_added_context() {
        let refusal =
            |error: anyhow::Result<()>| Refusal::of(&error.context("a.json").unwrap_err());
        assert_eq!(refusal(Err(anyhow!("no"))), BadInput.because("a.json: no"));
        assert_eq!(refusal(Err(io::Error::other("no").into())), Io.because("a.json: no"));
        assert_eq!(
            refusal(Err(anyhow!("no").context("`key`")).refuse_as(Unsupported)),
            Unsupported.because("a.json: `key`: no")
        );
    }
}
