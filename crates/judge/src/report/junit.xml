<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="tpgate" tests="{{ tests | length }}" skipped="{{ skipped }}" failures="{{ failures }}" errors="{{ errors }}">
    <testsuite name="tpgate" tests="{{ tests | length }}" skipped="{{ skipped }}" errors="{{ errors }}" failures="{{ failures }}" time="{{ time }}">
        <properties>
        {%- for name, value in properties %}
            <property name="{{ name }}" value="{{ value }}"/>
        {%- endfor %}
        </properties>
    {%- for test in tests %}
        <testcase name="{{ test.name }}" classname="tpgate"{% if test.time %} time="{{ test.time }}"{% endif %}>
        {%- if test.mark %}{% set mark = test.mark %}
            <{{ mark.element }} message="{{ mark.message }}"{% if mark.type %} type="{{ mark.type }}"{% endif %}>{{ mark.description }}</{{ mark.element }}>
        {%- endif %}
        {%- if test.output %}
            <system-out>{{ test.output }}</system-out>
        {%- endif %}
        </testcase>
    {%- endfor %}
    {%- if notes %}
        <system-out>{{ notes }}</system-out>
    {%- endif %}
    </testsuite>
</testsuites>
