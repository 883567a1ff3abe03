//! Our rate over each peer's, as a bar chart.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::report::Report;

const BAR: RGBColor = RGBColor(44, 123, 182);

pub(crate) fn draw(report: &Report, path: &Path) -> Result<()> {
    let rows: Vec<_> = report.comparisons.iter().rev().filter(|row| row.unit == "/s").collect();
    let ratios = || rows.iter().map(|row| row.ratio());
    let (least, most) = (ratios().fold(0.5, f64::min) / 1.5, ratios().fold(2.0, f64::max) * 1.5);

    let page =
        SVGBackend::new(path, (1400, 90 + 26 * u32::try_from(rows.len())?)).into_drawing_area();
    page.fill(&WHITE)?;
    let font = ("sans-serif", 15).into_font().color(&BLACK);
    let page = page.titled("fencepost's rate over the peer's", ("sans-serif", 18))?;
    let mut chart = ChartBuilder::on(&page)
        .margin(10)
        .margin_left(900)
        .x_label_area_size(25)
        .build_cartesian_2d((least..most).log_scale().base(2.0), 0.0..rows.len() as f64)?;
    let times = |ratio: &f64| format!("{ratio}×");
    chart.configure_mesh().disable_y_mesh().max_light_lines(0).x_label_formatter(&times).draw()?;

    let plot = chart.plotting_area();
    for (index, row) in rows.iter().enumerate() {
        let (y, ratio) = (index as f64 + 0.5, row.ratio());
        plot.draw(&Rectangle::new([(1.0, y - 0.3), (ratio, y + 0.3)], BAR.filled()))?;
        let label = |text, x, side| Text::new(text, (x, y), font.pos(Pos::new(side, VPos::Center)));
        plot.draw(&label(format!("{ratio:.2}"), ratio.max(1.0) * 1.05, HPos::Left))?;
        let (x, y) = plot.map_coordinate(&(least, y));
        let (name, left) =
            (format!("{} · {}", row.work, row.peer), Pos::new(HPos::Right, VPos::Center));
        page.draw_text(&name, &font.pos(left), (x - 8, y - page.get_base_pixel().1))?;
    }
    Ok(page.present()?)
}
