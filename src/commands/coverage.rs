//! `tpgate coverage`: shows what each tier runs and costs, and what the performance suite leaves
//! out.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use indicatif::HumanCount;
use tpgate_base::{exit::Exit, table, text};
use tpgate_manifest::{Case, FamilyNotes, Manifest};

#[derive(clap::Args)]
pub struct Args {
    /// A folder of manifests, such as `manifests`
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

pub fn run(args: Args) -> Result<Exit> {
    let Args { folder } = args;
    ensure!(folder.is_dir(), "{}: not a folder; name one that holds manifests", folder.display());
    let manifests = tpgate_manifest::load_all(std::slice::from_ref(&folder))?;
    let manifests = tpgate_manifest::select(manifests, &[], None)?;

    let (mut failures, mut warnings) = (Vec::new(), Vec::new());
    let mut rows =
        vec![["manifest", "tier", "cases", "performance suite"].map(String::from).into()];
    for manifest in &manifests {
        let path = manifest.path.as_deref().unwrap_or(&folder);
        let (notes, name) = (FamilyNotes::beside(path)?, &manifest.name);
        let status = match (notes.performance.contains(name), notes.not_performance.get(name)) {
            (true, None) => "included".to_owned(),
            (false, Some(reason)) => format!("excluded: {reason}"),
            (listed, _) => {
                let lists =
                    if listed { "both `performance` and" } else { "neither `performance` nor" };
                let file = FamilyNotes::path(path);
                failures.push(format!(
                    "{}: {name:?} is in {lists} `not_performance`; put it in one",
                    file.display()
                ));
                "undecided".to_owned()
            }
        };
        let premerge = manifest.testcases.iter().any(|case| case.premerge);
        let tier = if premerge { "premerge" } else { "nightly" };
        rows.push(vec![name.clone(), tier.into(), manifest.testcases.len().to_string(), status]);
        for case in &manifest.testcases {
            let weaknesses = tpgate_manifest::weaknesses(manifest, case);
            warnings.extend(weaknesses.iter().map(|why| format!("{}: {why}", case.name)));
        }
    }
    for file in tpgate_manifest::find_notes(&folder)? {
        failures.extend(stale_entries(&file, &manifests)?);
    }

    text::print(&format!("{}\n\n{}", table::render(rows), costs(&manifests)));
    for (label, lines) in [("WEAK", &warnings), ("FAIL", &failures)] {
        lines.iter().for_each(|line| text::print(&format!("{label} {}", text::printable(line))));
    }
    Ok(Exit::of(failures.is_empty()))
}

/// Returns a failure for each entry of a `family.json` that names nothing in its own folder.
fn stale_entries(file: &Path, manifests: &[Manifest]) -> Result<Vec<String>> {
    let notes = FamilyNotes::beside(file)?;
    let is_own = |one: &&Manifest| one.path.as_deref().and_then(Path::parent) == file.parent();
    let own = || manifests.iter().filter(is_own);
    let is_manifest = |name: &String| own().any(|one| one.name == *name);
    let is_case = |name: &String| own().flat_map(|one| &one.testcases).any(|c| c.name == *name);
    let suite = notes.performance.iter().chain(notes.not_performance.keys());
    let excuses = notes.may_not_run.keys().filter(|name| !is_case(name));
    let failure = |name| {
        format!(
            "{}: {name:?} is stale, as this folder has no such manifest; remove it",
            file.display()
        )
    };
    Ok(suite.chain(excuses).filter(|name| !is_manifest(name)).map(failure).collect())
}

/// Estimates a model's number of parameters without contacting the hub. It uses the config if the
/// model is a local folder, and otherwise a size in the id, as in `Qwen3.5-0.8B`.
fn parameters(manifest: &Manifest) -> Option<f64> {
    let model = manifest.model()?;
    if Path::new(&model).is_dir() {
        return Some(tpgate_checkpoint::find_config(&model).ok()?.0.parameters() as f64);
    }
    model.to_uppercase().split(['-', '_', '/', '@']).find_map(|part| {
        let sized = |(unit, size)| Some(part.strip_suffix(unit)?.parse::<f64>().ok()? * size);
        [('B', 1e9), ('M', 1e6)].into_iter().find_map(sized).filter(|size| size.is_finite())
    })
}

/// Estimates a case's number of tokens over all its runs. If no oracle gives the prompt's length,
/// it assumes four bytes for each token.
fn tokens(manifest: &Manifest, case: &Case) -> usize {
    let oracle = case.oracle();
    let counted = oracle.prompts().next().map(|(_, ids)| ids.len()).or(oracle.prompt_tokens);
    let prompt = counted.unwrap_or_else(|| case.text().len().div_ceil(4));
    (prompt.min(tpgate_base::ids::MAX_POSITIONS) + case.new_tokens(manifest.task))
        * (1 + case.determinism_reruns)
}

fn costs(manifests: &[Manifest]) -> String {
    let row = |(tier, all): (&str, bool)| {
        let (mut loaded, mut cases, mut fed, mut unknown_sizes) = (0, 0, 0, 0);
        let (mut weights, mut flops) = (0.0, 0.0);
        for manifest in manifests {
            let own = manifest.testcases.iter().filter(|case| all || case.premerge);
            let own: Vec<usize> = own.map(|case| tokens(manifest, case)).collect();
            if own.is_empty() {
                continue;
            }
            let (size, count) = (parameters(manifest), own.iter().sum::<usize>());
            (loaded, cases, fed) = (loaded + 1, cases + own.len(), fed + count);
            unknown_sizes += usize::from(size.is_none());
            weights += size.unwrap_or(0.0);
            flops += 2.0 * size.unwrap_or(0.0) * count as f64;
        }
        let unknown = (unknown_sizes > 0).then(|| format!("and {unknown_sizes} of unknown size"));
        let counts = [loaded, cases, fed].map(|count| HumanCount(count as u64).to_string());
        let sizes = [format!("{:.2}B", weights / 1e9), format!("{:.2}", flops / 1e12)];
        [tier.to_owned()].into_iter().chain(counts).chain(sizes).chain(unknown).collect()
    };
    let titles = ["tier", "manifests", "cases", "tokens", "parameters loaded", "TFLOP"];
    let tiers = [("premerge", false), ("nightly", true)].map(row);
    table::render([titles.map(String::from).into()].into_iter().chain(tiers))
}
