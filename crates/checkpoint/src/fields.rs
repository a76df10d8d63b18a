//! Reads a JSON object key by key. Each key is removed as it is read, so the keys that are left at
//! the end are the ones that nothing used.

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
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

    pub fn optional_size(&mut self, key: &str, max: usize) -> Result<Option<usize>> {
        let given = self.optional(key)?;
        given.map(|size| self.size(key, Some(size), max)).transpose()
    }

    /// Reads `sliding_window`. It has its `usual` value if it is absent, and none if it is null.
    pub fn window(&mut self, usual: usize) -> Result<Option<usize>> {
        self.assume(json!({"sliding_window": usual}));
        self.optional_size("sliding_window", usize::MAX)
    }

    pub fn soft_cap(&mut self, key: &str) -> Result<Option<f32>> {
        let given = self.optional(key)?;
        given.map(|cap| Ok(self.positive(key, Some(cap))? as f32)).transpose()
    }

    /// Adds those keys of an object that are absent. A null stays as it is.
    pub fn assume(&mut self, usual: Value) {
        for (key, value) in usual.as_object().into_iter().flatten() {
            self.0.entry(key).or_insert_with(|| value.clone());
        }
    }

    /// Refuses any key that has not been read. `place` completes the message.
    pub fn refuse_the_rest(&self, place: &str) -> Result<()> {
        match self.0.iter().find(|(_, value)| !value.is_null()) {
            Some((key, _)) => {
                bail!(Unsupported.because(format!("`{key}` is not implemented {place}")))
            }
            None => Ok(()),
        }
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
