//! A JSON object read key by key, which remembers the keys that nobody asked for.

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tpgate_base::refusal::RefusalKind::Unsupported;

pub struct Fields(pub Map<String, Value>);

impl Fields {
    /// A null counts as absent.
    pub fn optional<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        let value = self.0.shift_remove(key).unwrap_or_default();
        tpgate_base::files::from_value(&value).with_context(|| format!("`{key}`"))
    }

    pub fn or<T: DeserializeOwned>(&mut self, key: &str, default: T) -> Result<T> {
        Ok(self.optional(key)?.unwrap_or(default))
    }

    /// A whole number from 1 to `most`.
    pub fn size(&mut self, key: &str, default: Option<usize>, most: usize) -> Result<usize> {
        let size =
            self.optional(key)?.or(default).with_context(|| format!("`{key}` is missing"))?;
        ensure!((1..=most).contains(&size), "`{key}` is {size}; it must be from 1 to {most}");
        Ok(size)
    }

    pub fn positive(&mut self, key: &str, default: Option<f64>) -> Result<f64> {
        let value =
            self.optional(key)?.or(default).with_context(|| format!("`{key}` is missing"))?;
        // The maths is in f32, where a number far beyond these would be zero or infinite.
        ensure!(
            (1e-15..=1e15).contains(&value),
            "`{key}` is {value:?}; it must be from 1e-15 to 1e15"
        );
        Ok(value)
    }

    /// Refuses an option unless it is absent or has one of the values that we implement.
    pub fn only(&mut self, key: &str, implemented: &[Value]) -> Result<()> {
        let Some(value) = self.optional::<Value>(key)? else { return Ok(()) };
        let same = |known: &Value| *known == value || known.as_f64().is_some_and(|n| value == n);
        ensure!(
            implemented.iter().any(same),
            Unsupported.because(format!(
                "`{key}` is {value}, which changes the maths and is not implemented; \
             use a checkpoint without it"
            ))
        );
        Ok(())
    }
}
