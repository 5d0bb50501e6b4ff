"""Fit both kinds of survival model to the 6-MP leukaemia trial: python -m crmpp.demo [FIGURE]."""

import argparse

import crmpp
from crmpp.results.plots import axes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", nargs="?", default="crmpp-demo.png", help="where to write the figure")
    path, trial = parser.parse_args().figure, crmpp.datasets.gehan()
    figure = axes(None, (13, 4.2)).figure  # made first, so that a missing matplotlib is reported at once
    figure.clear()
    panels = figure.subplots(1, 3)

    steps = crmpp.fit_survival(trial, time="time", event="event", strata="treat")
    smooth = crmpp.fit_hazard(trial, time="time", event="event", strata="treat")
    for name, fit in ("Neutral to the right", steps), ("Kernel-mixture hazard", smooth):
        gain = crmpp.contrast(fit.rmst(23), "treat", reference="control")["difference"]
        band, diagnostics = crmpp.bands(gain).squeeze(), fit.summary()
        print(f"{name} ({fit.notes['method']} sampler)")
        print(
            f"  weeks of remission that 6-MP adds, out of 23: {band['mean']:.1f} "
            f"(95% interval {band['lower']:.1f} to {band['upper']:.1f})"
        )
        print(
            f"  largest R-hat {diagnostics['r_hat'].max():.3f}, least ESS {diagnostics['ess'].min():.0f}, "
            f"{fit.notes.get('divergences', 0)} divergences"
        )

    steps.plot(ax=panels[0]).set_title("Neutral to the right", loc="left")
    smooth.plot(ax=panels[1]).set_title("Kernel mixture", loc="left")
    smooth.plot("hazard", ax=panels[2]).set_title("Its hazard of relapse", loc="left")
    panels[2].set(xlim=(0, 23), ylim=(0, 0.7))  # no control is at risk after week 23
    for ax, label in zip(panels, ["share in remission"] * 2 + ["relapses per week"], strict=True):
        ax.set(xlabel="weeks", ylabel=label)
        ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)
    print(f"Wrote {path}")


if __name__ == "__main__":
    main()
