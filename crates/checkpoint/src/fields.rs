//! Reads a JSON object key by key. Each key is removed as it is read, so the keys that are left at
//! the end are the ones that nothing used.

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tpgate_base::refusal::RefusalKind::Unsupported;

pub struct Fields(pub Map<String, Value>);

impl Fields {
    /// Reads a key that may be absent. A null counts as absent.
    pub fn optional<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        let value = self.0.shift_remove(key).unwrap_or_default();
        tpgate_base::files::from_value(&value).with_context(|| format!("`{key}`"))
    }

    pub fn or<T: DeserializeOwned>(&mut self, key: &str, default: T) -> Result<T> {
        Ok(self.optional(key)?.unwrap_or(default))
    }

    /// Reads a whole number from 1 to `max`.
    pub fn size(&mut self, key: &str, default: Option<usize>, max: usize) -> Result<usize> {
        let size =
            self.optional(key)?.or(default).with_context(|| format!("`{key}` is missing"))?;
        ensure!((1..=max).contains(&size), "`{key}` is {size}; it must be from 1 to {max}");
        Ok(size)
    }

    pub fn positive(&mut self, key: &str, default: Option<f64>) -> Result<f64> {
        let value =
            self.optional(key)?.or(default).with_context(|| format!("`{key}` is missing"))?;
        // The model computes in f32, where a number far outside this range becomes zero or
        // infinite.
        ensure!(
            (1e-15..=1e15).contains(&value),
            "`{key}` is {value:?}; it must be from 1e-15 to 1e15"
        );
        Ok(value)
    }

    /// Reads `layer_types`, which must give one of the `known` types for each of `count` layers.
    pub fn layer_types(&mut self, count: usize, known: &[&str]) -> Result<Option<Vec<String>>> {
        let Some(types) = self.optional::<Vec<String>>("layer_types")? else { return Ok(None) };
        ensure!(
            types.len() == count,
            "`layer_types` must have `num_hidden_layers` ({count}) entries"
        );
        match types.iter().find(|name| !known.contains(&name.as_str())) {
            Some(name) => bail!(Unsupported.because(format!(
                "`layer_types` has {name:?}, which is not implemented for this family"
            ))),
            None => Ok(Some(types)),
        }
    }

    /// Refuses an option unless it is absent or has one of the values that we implement.
    pub fn require_one_of(&mut self, key: &str, implemented: &[Value]) -> Result<()> {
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
