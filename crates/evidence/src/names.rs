//! Identifiers that are stored as plain strings, in which a few fixed words have special meanings.

use serde::{Deserialize, Serialize};

/// Defines an enum that reads from and writes to a plain string. Any text that is not one of the
/// fixed words goes to the last variant, since other engines write these fields too.
macro_rules! stored_as_text {
    ($(#[$doc:meta])* $name:ident { $($fixed:tt)* } $(#[$other_doc:meta])* $other:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        #[derive(strum::Display, strum::EnumString)]
        #[serde(from = "String", into = "String")]
        #[strum(serialize_all = "lowercase")]
        pub enum $name {
            $($fixed)*
            $(#[$other_doc])*
            #[strum(default)]
            $other(String),
        }

        impl Default for $name {
            fn default() -> Self {
                Self::$other(String::new())
            }
        }

        impl From<String> for $name {
            fn from(text: String) -> Self {
                text.as_str().into()
            }
        }

        impl From<$name> for String {
            fn from(value: $name) -> String {
                value.to_string()
            }
        }
    };
}

stored_as_text!(
    /// The back end whose kernels a rank ran.
    Backend { Cpu, Cuda, }
    /// Another engine, under the name that it gives itself.
    Other
);

stored_as_text!(
    /// The device that a rank ran on.
    DeviceId {
        Cpu,
        /// The rank found no GPU, although other ranks did.
        #[strum(serialize = "none")]
        NoGpu,
    }
    /// A GPU, by its UUID.
    Gpu
);

stored_as_text!(
    /// The id that ties the journals in a run folder to its `run.json`.
    RunId {
        /// Another engine wrote the folder. Its ranks share no random id, so each journal has a
        /// `job` record instead.
        Tap,
    }
    /// The random id of one of tpgate's own runs.
    Random
);

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_value_is_stored_as_its_plain_text() {
        let stored = json!(["cpu", "cuda", "vllm", "cpu", "none", "GPU-5e1f", "tap", "0f3a"]);
        let values = (
            Backend::Cpu,
            Backend::Cuda,
            Backend::Other("vllm".into()),
            DeviceId::Cpu,
            DeviceId::NoGpu,
            DeviceId::Gpu("GPU-5e1f".into()),
            RunId::Tap,
            RunId::Random("0f3a".into()),
        );
        assert_eq!(json!(values), stored);
        assert_eq!(values, serde_json::from_value(stored).unwrap());
    }
}
