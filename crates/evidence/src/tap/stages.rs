//! Divides a recording's ranks into pipeline stages. Without a pipeline, all are in one stage.

use std::ops::Range;

use tpgate_base::ids::Site;

use super::TapJournal;

/// Every rank's journal, in rank order. Ranks are numbered through the stages.
#[derive(Clone, Copy)]
pub struct Stages<'a>(pub &'a [&'a TapJournal]);

impl<'a> Stages<'a> {
    fn each(self) -> impl Iterator<Item = &'a [&'a TapJournal]> + Clone {
        self.0.chunk_by(|a, b| a.first_layer == b.first_layer)
    }

    pub fn count(self) -> usize {
        self.each().count()
    }

    /// How many ranks a stage has.
    pub fn width(self) -> usize {
        self.each().next().map_or(0, <[_]>::len)
    }

    /// Whether the stages follow each other from layer 0 on, with equally many ranks.
    pub fn are_in_order(self) -> bool {
        self.0.first().is_none_or(|it| it.first_layer == 0)
            && self.0.is_sorted_by_key(|it| it.first_layer)
            && self.each().all(|it| it.len() == self.width())
    }

    /// The numbers of the ranks that compute a site.
    pub fn ranks_at(self, site: Site) -> Range<usize> {
        let without = if site == Site::LOGITS { usize::MAX } else { 0 };
        let layer = site.layer.map_or(without, |it| it.0);
        let end = self.0.partition_point(|it| it.first_layer <= layer);
        end.saturating_sub(self.width())..end
    }

    /// Their journals.
    pub fn at(self, site: Site) -> &'a [&'a TapJournal] {
        &self.0[self.ranks_at(site)]
    }
}

#[cfg(test)]
mod tests {
    use tpgate_base::ids::Op;

    use super::*;

    fn with<T>(first_layers: &[usize], read: impl Fn(Stages) -> T) -> T {
        let mut all = vec![TapJournal::default(); first_layers.len()];
        all.iter_mut().zip(first_layers).for_each(|(it, layer)| it.first_layer = *layer);
        read(Stages(&Vec::from_iter(&all)))
    }

    #[test]
    fn a_site_belongs_to_the_last_stage_that_begins_before_it() {
        let sites = [Site::EMBED, Site::at(3, Op::Mlp), Site::at(4, Op::Attention), Site::LOGITS];
        let ranks = with(&[0, 0, 4, 4, 9, 9], |stages| sites.map(|it| stages.ranks_at(it)));
        assert_eq!(ranks, [0..2, 0..2, 2..4, 4..6]);
    }

    #[test]
    fn stages_that_are_uneven_swapped_or_lack_the_first_are_not_in_order() {
        let all: [&[usize]; 4] = [&[0, 0, 4, 4], &[0, 0, 4], &[0, 9, 4], &[4, 9]];
        assert_eq!(all.map(|it| with(it, |it| it.are_in_order())), [true, false, false, false]);
    }
}
