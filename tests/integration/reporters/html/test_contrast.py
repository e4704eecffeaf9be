import pytest

from support import named

# Paints each text's backgrounds over one another, and returns the texts below WCAG's ratio of 4.5.
FAINT_TEXTS = """() => {
    const pen = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
    const luminance = (colours) => {
        for (const colour of colours) { pen.fillStyle = colour; pen.fillRect(0, 0, 1, 1); }
        const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data]
            .map((v) => v / 255).map((v) => (v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4));
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const backgrounds = (e) => (e ? [...backgrounds(e.parentElement), getComputedStyle(e).backgroundColor] : []);
    const hasText = (e) => e.placeholder || [...e.childNodes].some((child) => child.data?.trim());
    const texts = [...document.querySelectorAll("body *")].filter((e) => e.checkVisibility() && hasText(e));
    const faint = texts.map((e) => {
        const style = getComputedStyle(e, e.placeholder ? "::placeholder" : null);
        const ratio = luminance([e instanceof SVGElement ? style.fill : style.color]) / luminance(backgrounds(e));
        return [e.textContent, Math.max(ratio, 1 / ratio)];
    }).filter(([, ratio]) => ratio < 4.5);
    return [texts.length, faint];
}"""


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_all_text_has_enough_contrast(report, demo, trace, theme):
    joint = f"graph={named(demo, 'copy.started')[0]['joint']}"
    page = report(demo, "--trace", trace, at=f"#theme={theme}")
    address = page.url.partition("#")[0]
    places = {
        "": ".glance .key",
        "view=time": "#costs .cell",
        f"{joint}&node=copy_4&dead=1&fold=1": "#details h2:text-is('copy_4')",
        f"{joint}&node=mm": "#details h2:text-is('mm')",
        f"{joint}&node=cos_3": "#details h2:text-is('cos_3')",
    }
    for place, drawn in places.items():
        page.goto(f"{address}#{place}&theme={theme}")
        page.wait_for_selector(drawn)
        count, faint = page.evaluate(FAINT_TEXTS)
        assert count > 20
        assert faint == []
