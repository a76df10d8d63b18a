use super::{Endpoint, directions::Directions, request::Work};
use tpgate_evidence::probe::*;
impl Endpoint<'_> {
    pub(super) fn find_lean(
        &self,
        _: &Round,
        fixed: &[&Work],
        directions: &[Directions],
    ) -> anyhow::Result<(Option<Lean>, Vec<Sensitivity>)> {
        let mut out = Vec::<f32>::new();
        for (i, (work, own)) in fixed.iter().zip(directions).enumerate() {
            for (at, p) in own.along(&work.tokens).iter().enumerate() {
                let Some(l) = work.logprobs_at(at) else { continue };
                out.extend([
                    i as f32,
                    at as f32,
                    work.request.prompt.len() as f32,
                    work.tokens[at].0 as f32,
                    p.likeliest.log_total,
                    p.moves.len() as f32,
                ]);
                out.extend(p.likeliest.logits.iter().map(|it| it.1));
                out.extend(
                    p.likeliest
                        .logits
                        .iter()
                        .map(|it| l.of.iter().find(|o| o.0 == it.0).map_or(f32::NAN, |o| o.1.0)),
                );
                out.extend(p.moves.concat());
            }
        }
        if let Ok(p) = std::env::var("DUMP") {
            std::fs::write(p, Vec::from_iter(out.iter().flat_map(|it| it.to_le_bytes())))?;
        }
        Ok((None, Vec::new()))
    }
}
