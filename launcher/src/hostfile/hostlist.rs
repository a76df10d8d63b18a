//! Expands Slurm's lists of hosts, such as `gpu[01-04,07],login`.

use anyhow::{Context, Result, ensure};

pub const MAX_HOSTS: usize = tpgate_base::ids::MAX_RANKS / 8;

/// Splits a list at the commas that are outside brackets.
pub fn items(list: &str) -> impl Iterator<Item = &str> {
    let mut inside = false;
    list.split(move |c| {
        inside = (inside || c == '[') && c != ']';
        c == ',' && !inside
    })
}

/// The names that one item stands for. A range keeps the leading zeros of its first number.
pub fn expand(item: &str) -> Result<Vec<String>> {
    let advice = || format!("{item:?} has a bad range; write it as gpu[01-04,07]");
    let (mut names, mut rest) = (vec![String::new()], item);
    while let Some((stem, bracket)) = rest.split_once('[') {
        let ranges;
        (ranges, rest) = bracket.split_once(']').with_context(advice)?;
        let mut numbers = Vec::new();
        for range in ranges.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let ends = first.parse::<u64>().ok().zip(last.parse::<u64>().ok());
            let (low, high) = ends.filter(|(low, high)| low <= high).with_context(advice)?;
            let width = first.len().min(20);
            numbers
                .extend((low..=high).take(MAX_HOSTS + 1).map(|number| format!("{number:0width$}")));
            ensure!(
                names.len() * numbers.len() <= MAX_HOSTS && item.len() < 1 << 16,
                "more hosts than the limit of {MAX_HOSTS}"
            );
        }
        let longer =
            |name: &String| Vec::from_iter(numbers.iter().map(|it| format!("{name}{stem}{it}")));
        names = names.iter().flat_map(longer).collect();
    }
    Ok(names.into_iter().map(|name| name + rest).collect())
}
